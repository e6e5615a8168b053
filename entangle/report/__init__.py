"""What people read: the verdict, the closing table, the pages of HTML and `records.csv`."""
