from types import SimpleNamespace

import pytest

from jobmesh.controller.client.client import Client
from jobmesh.frontend.follower import JobFollower
from jobmesh.protocols.messages import client_messages as c

END = c.Finished(1, 0, 0, 0, "", 0)


class Fragile(JobFollower):
    def __init__(self, *batches):
        client = Client(lambda call: call())
        super().__init__(client, None, SimpleNamespace(status=0, hung_up=False))
        self.heard = []
        for batch in batches:
            client.received(batch)

    def on_notice(self, event):
        self.heard.append(event.text)
        if event.text == "breaks":
            raise BrokenPipeError


def test_it_goes_on_after_an_error_and_stops_at_the_end():
    follower = Fragile([c.Notice("breaks"), c.Notice("next")], [END, c.Notice("late")])
    with pytest.raises(BrokenPipeError):
        follower.follow()
    follower.follow()
    assert follower.heard == ["breaks", "next"] and follower.finished == END


@pytest.mark.parametrize("batches", [[[c.Notice("breaks"), END]], [[c.Notice("breaks"), c.Notice("next")], [END]]])
def test_it_can_skip_to_the_end_wherever_that_is(batches):
    follower = Fragile(*batches)
    with pytest.raises(BrokenPipeError):
        follower.follow()
    follower.skip_to_end()
    assert follower.heard == ["breaks"] and follower.finished == END
