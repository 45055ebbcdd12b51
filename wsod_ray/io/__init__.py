"""Images, label tables, the run folder and exports, on any fsspec storage. Nothing here imports Ray or PyTorch."""
