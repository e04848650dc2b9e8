"""JSON schemas: the types that they give a tool's arguments, and the grammars that enforce them."""
