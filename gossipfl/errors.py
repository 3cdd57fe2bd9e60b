"""The errors of every layer. A message says what happened, where, and what to do."""


class GossipError(Exception):
    """A failure that gossipfl can explain. The command line prints it and exits with 1."""


class UsageError(GossipError, ValueError):
    """A bad option, argument or input file. The command line prints it and exits with 2."""


class PeerError(GossipError):
    """A peer was unreachable or broke the protocol. It ends one conversation, never the node."""


class StoppedError(GossipError):
    """The node has obeyed `gossipfl stop`. The command line prints it and exits with 0."""
