"""What a peer of the protocol's first version can read. It refuses a row with more fields than it knows."""

from jobmesh.protocols.messages.agent_messages import Facts, Prepare, Signal
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import Profile
from jobmesh.protocols.system.signals import linux_number

FACTS_FIELDS = Facts._fields.index("clock") + 1
_PROFILE_FIELDS = Profile._fields.index("bypass") + 1


def downgraded(message: Message) -> Message:
    """Such an agent runs a task without what later profiles can ask for."""
    if type(message) is Prepare:
        return message._replace(profile=message.profile[:_PROFILE_FIELDS])  # type: ignore[arg-type]
    if type(message) is Signal and isinstance(message.name, str):
        return message._replace(name=linux_number(message.name))
    return message
