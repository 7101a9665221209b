import pytest
from e2b import CommandExitException, InvalidArgumentException, NotFoundException, PtySize, SandboxException

SIZE = PtySize(rows=24, cols=80)


def read_until(terminal, text):
    screen = b""
    for _, _, data in terminal:
        screen += data
        if text in screen:
            return
    pytest.fail(f"the terminal ended without {text!r}: {screen!r}")


def test_a_terminal_belongs_to_its_user_and_can_be_resized(sandbox):
    terminal = sandbox.pty.create(SIZE)
    sandbox.pty.send_stdin(terminal.pid, b"echo $(stty size </dev/tty) $(stat -c %U $(tty))\n")
    read_until(terminal, b"24 80 nobody")
    sandbox.pty.resize(terminal.pid, PtySize(rows=50, cols=132))
    sandbox.pty.send_stdin(terminal.pid, b"stty size\n")
    read_until(terminal, b"50 132")
    with pytest.raises(InvalidArgumentException):
        sandbox.pty.resize(terminal.pid, PtySize(rows=70_000, cols=1))
    assert sandbox.pty.kill(terminal.pid)
    assert not sandbox.pty.kill(terminal.pid)


def test_ctrl_c_interrupts_the_foreground_job_alone(sandbox):
    terminal = sandbox.pty.create(SIZE)
    sandbox.pty.send_stdin(terminal.pid, b"sh -c 'echo $((6 * 7))!; exec sleep 600'; exit 1\n")
    read_until(terminal, b"42!")
    sandbox.pty.send_stdin(terminal.pid, b"\x03")
    read_until(terminal, b"$ ")
    sandbox.pty.send_stdin(terminal.pid, b"exit\n")
    with pytest.raises(CommandExitException) as ended:
        terminal.wait()
    assert ended.value.exit_code == 130


def test_a_second_client_gets_everything_up_to_the_exit_and_no_descriptor_leaks(fresh_envd, eventually):
    fresh_envd.init()
    sandbox = fresh_envd.sdk()
    first = sandbox.pty.create(SIZE)
    first.disconnect()
    second, screen = sandbox.pty.connect(first.pid), []
    sandbox.pty.stream_input(first.pid, ["exec seq ", b"30000\n"])
    second.wait(on_pty=screen.append)
    assert b"".join(screen).endswith(b"".join(b"%d\r\n" % number for number in range(1, 30001)))
    eventually(lambda: not any("/dev/pt" in target for target in fresh_envd.descriptors()))


def test_pipes_and_terminals_refuse_each_others_calls(sandbox):
    terminal, command = sandbox.pty.create(SIZE), sandbox.commands.run("cat", background=True, stdin=True)
    for call, complaint in [
        (lambda: sandbox.commands.send_stdin(terminal.pid, "x"), "as pty"),
        (lambda: sandbox.commands.close_stdin(terminal.pid), "Ctrl-D"),
        (lambda: sandbox.pty.send_stdin(command.pid, b"x"), "as stdin"),
        (lambda: sandbox.pty.resize(command.pid, SIZE), "no terminal"),
    ]:
        with pytest.raises(SandboxException, match=complaint):
            call()
    assert terminal.kill()
    assert command.kill()


async def test_the_async_client_streams_input_in_order(envd):
    sandbox, screen = envd.async_sdk(), []
    terminal = await sandbox.pty.create(SIZE, on_data=screen.append)
    async with sandbox.pty.stream_input(terminal.pid) as keyboard:
        for key in "echo =$((6 * 7))=; exit\n":
            await keyboard.send(key)
    await terminal.wait()
    assert b"=42=" in b"".join(screen)
    with pytest.raises(NotFoundException):
        await sandbox.pty.stream_input(terminal.pid).close()
