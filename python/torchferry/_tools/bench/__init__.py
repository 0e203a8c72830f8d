"""`python -m torchferry bench`: torchferry beside its peers, on whatever device the machine has."""
