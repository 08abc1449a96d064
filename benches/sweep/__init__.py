"""Times every feature through every interface, beside its peers and its hardware limit."""
