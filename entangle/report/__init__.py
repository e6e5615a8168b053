"""What people read: the verdict, the closing table, `report.html` and `records.csv`."""
