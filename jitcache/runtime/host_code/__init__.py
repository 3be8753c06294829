"""Loading a library of host code, and calling its entries. A call is checked and ordered as a launch is."""
