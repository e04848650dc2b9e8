"""Which IP addresses belong to the public internet."""

from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
_PROTOCOL_USE = IPv4Network("192.0.0.0/24")  # Before 3.11.10, Python takes most of it for global.


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if (carried := _carried(address)) is None:
            return address in _UNICAST and address.is_global
        address = carried
    return address.is_global and not address.is_multicast and address not in _PROTOCOL_USE


def _carried(address: IPv6Address) -> IPv4Address | None:
    """The IPv4 address that a packet to this one would reach."""
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour
