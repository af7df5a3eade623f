"""The HTML pages of the service. They reuse the templates and plots of `driftcal.report`."""
