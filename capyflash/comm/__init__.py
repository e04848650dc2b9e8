"""How two ranks add and exchange their halves."""
