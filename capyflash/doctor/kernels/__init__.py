"""Each kernel beside its torch version. `suite` has the doctor's shapes; tests add the 27B's."""
