import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from workbench.inference.host import Host
from workbench.subprocesses import SubprocessStopped


def test_conversations_take_turns_and_stop_only_their_own_call():
    host, served, waiting = Host(), [], {name: threading.Event() for name in ("second", "third", "leaver")}

    def use(name):
        def on_wait(ahead):
            waiting[name].set()
            if name == "leaver":
                raise SubprocessStopped

        with host.subprocess(name, on_wait) as subprocess:
            served.append((name, subprocess.call("os:getpid")))

    with ThreadPoolExecutor(3) as threads:
        with host.subprocess("first", lambda ahead: None) as subprocess:
            child, uses = subprocess.call("os:getpid"), {}
            for name, is_waiting in waiting.items():
                uses[name] = threads.submit(use, name)
                assert is_waiting.wait(60)
            with pytest.raises(SubprocessStopped):
                uses["leaver"].result()
            host.cancel("second")
            assert subprocess.call("os:getpid") == child and not served
        uses["third"].result()
    assert served == [("second", child), ("third", child)]

    with host.subprocess("first", lambda ahead: None) as subprocess:
        host.cancel("first")
        assert subprocess.call("os:getpid") != child
    host.unload()
