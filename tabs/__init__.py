"""The page: widgets and wiring only. Each tab's `tab.py` has `build(page)`; `launcher` joins and serves them."""
