"""Tests against llama.cpp and a small real model. `install.sh` says how to run them."""
