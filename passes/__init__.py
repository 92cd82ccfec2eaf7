"""One file per pass; `pipeline` orders them."""
