// The page is fetched and swapped in place. A reload that met an outage would leave the
// browser's or a proxy's error page, which never tries again.
const { root, reload } = document.documentElement.dataset;
const here = location.origin + location.pathname + location.search; // fetch refuses user:password@.

// Only the browser knows of a prefix that a proxy strips and does not report.
function showAddress() {
  const address = new URL(root, here).href.replace(/\/$/, "");
  for (const command of document.querySelectorAll("[data-address]")) {
    command.textContent = command.textContent.replace(command.dataset.address, () => address);
  }
}

// Open sections, and the input that has the focus, are preserved across the swap.
function swap(main) {
  const old = document.activeElement;
  const open = [...document.querySelectorAll("details[open]")].map((each) => each.id);
  for (const each of main.querySelectorAll("details")) each.open = open.includes(each.id);
  document.querySelector("main").replaceWith(main);
  const box = old.matches("input") && [...main.querySelectorAll("input")].find((each) => each.name === old.name);
  if (!box) return;
  box.value = old.value;
  box.focus({ preventScroll: true });
  box.setSelectionRange(old.selectionStart, old.selectionEnd);
}

let shownAt = new Date();
let timer;
async function refresh() {
  const notice = document.getElementById("stale");
  clearTimeout(timer);
  try {
    if (document.hidden) return;
    const reply = await fetch(here, {
      headers: { Accept: "text/html" },
      cache: "no-store",
      signal: AbortSignal.timeout?.(2000 * reload),
    });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (reply.status >= 500 || !page.documentElement.dataset.root) throw new Error(reply.status);
    swap(page.querySelector("main"));
    document.title = page.title;
    shownAt = new Date();
    notice.hidden = true;
    showAddress();
  } catch {
    notice.querySelector("time").textContent = shownAt.toLocaleString();
    notice.hidden = false;
  } finally {
    clearTimeout(timer);
    timer = setTimeout(refresh, 1000 * reload);
  }
}

showAddress();
if (reload) {
  timer = setTimeout(refresh, 1000 * reload);
  document.addEventListener("visibilitychange", refresh);
}
