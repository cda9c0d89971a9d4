"""Videos, dashboards, charts and reports."""
