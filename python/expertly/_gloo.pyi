import expertly._core


def connect(arg0: expertly._core.Rendezvous, arg1: str, /) -> expertly._core.Collective: ...
