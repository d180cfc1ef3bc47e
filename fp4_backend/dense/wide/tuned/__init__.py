"""The wide kernel's pass over the pages, in Gluon."""
