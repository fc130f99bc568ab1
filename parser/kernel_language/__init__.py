"""The kernel language: index notation over dense and ragged dimensions."""
