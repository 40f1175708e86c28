"""The modules that users build with."""
