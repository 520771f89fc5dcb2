"""Where records are shared between processes. A store only reads and writes them."""
