"""The rank processes: starting them, joining them, and noticing when one dies or stalls."""
