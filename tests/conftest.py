from hypothesis import settings

# No deadline, since an example may be the one that compiles a kernel.
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
