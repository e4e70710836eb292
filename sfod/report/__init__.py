"""What people and programs read after a run: results.json, the terminal's table, report.html."""
