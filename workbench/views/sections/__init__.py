"""One module for each kind of result: its findings, charts and tables, as HTML."""
