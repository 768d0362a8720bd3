"""What `data inspect`, `data show` and the Data tab tell about a dataset."""
