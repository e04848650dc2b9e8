"""One module per protocol, each a translation to one request and from one event stream."""
