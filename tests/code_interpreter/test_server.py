"""The code interpreter's server, through E2B's client."""

import base64
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException

from tests.envd.conftest import PATIENCE_S
from tests.hosts.host import eventually

AWKWARD = 'it\'s "$HOME" `id` \\n\n\t\x03é\u2028!!'


def printed(execution):
    assert not execution.error, execution.error
    return "".join(execution.logs.stdout)


def test_the_warm_kernel_has_the_libraries_loaded_but_no_trace_of_that(interpreter):
    first = interpreter.run_code("import sys; ['pandas' in sys.modules, 'matplotlib.pyplot' in sys.modules, dir()]")
    *loaded, names = first.results[0].json
    assert (first.execution_count, loaded, len(first.results)) == (1, [True, True], 1)
    assert not {"pd", "plt", "table"} & set(names)


def test_output_a_result_and_an_error(interpreter):
    done = interpreter.run_code(f"import sys; print({AWKWARD!r}); print('oh', file=sys.stderr); 'word'")
    assert (printed(done), done.logs.stderr, done.text) == (AWKWARD + "\n", ["oh\n"], "word")
    error = interpreter.run_code("def f():\n    1 / 0\nf()").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in error.traceback
    assert "\x1b" not in error.traceback
    assert interpreter.run_code("input()").error.name == "StdinNotImplementedError"
    assert interpreter.run_code("").results == []


def test_no_output_is_lost_however_fast_it_comes(interpreter):
    done = interpreter.run_code("for n in range(3000): display(n)")
    assert [each.text for each in done.results] == [str(n) for n in range(3000)]


def test_a_table_comes_as_data(interpreter):
    columns = "{'n': [1.5, None], 3: pd.to_datetime(['2020-01-02', None]), 'o': [{1}, pd.NA]}"
    (table,) = interpreter.run_code(f"import pandas as pd; pd.DataFrame({columns})").results
    assert table.data == {"n": [1.5, None], "3": ["2020-01-02T00:00:00", None], "o": ["{1}", None]}
    assert "<table" in table.html
    assert interpreter.run_code("[2**80, object]").results[0].formats() == ["text"]


def test_a_plot_comes_as_a_picture_and_as_data(interpreter):
    done = interpreter.run_code("import matplotlib.pyplot as plt; plt.bar(['a', 'b'], [1, 2]); plt.show(); 7")
    plot, number = done.results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
    assert [(bar.label, bar.value) for bar in plot.chart.elements] == [("a", 1), ("b", 2)]
    assert (plot.is_main_result, number.is_main_result) == (False, True)

    unreadable = interpreter.run_code("for axes in plt.subplots(2)[1]: axes.imshow([[1]])")
    assert (unreadable.error, unreadable.logs.stderr) == (None, [])
    assert unreadable.results[0].png


def test_a_shown_or_saved_image_and_an_unknown_format_are_results(interpreter):
    code = (
        "from PIL import Image; i = Image.new('RGB', (2, 2)); i.show(); i.save('i.png'); display({'a/b': 1}, raw=True)"
    )
    shown, saved, other = interpreter.run_code(code).results
    assert shown.png
    assert saved.png
    assert other.extra == {"a/b": 1}


@pytest.mark.parametrize(
    ("language", "show", "assign"),
    [
        ("python", "import os; print(os.getenv('{}', 'unset').encode().hex())", "os.environ['OWN'] = 'own'"),
        ("bash", 'printf %s "${{{}-unset}}" | od -An -v -tx1', "export OWN=own"),
    ],
)
def test_a_calls_variables_hide_the_sandboxs_for_that_call(interpreter, language, show, assign):
    def value(name, **envs):
        return bytes.fromhex(printed(interpreter.run_code(show.format(name), language=language, envs=envs))).decode()

    assert [value("SHADOWED"), value("SHADOWED", SHADOWED=AWKWARD), value("SHADOWED")] == [
        "sandbox",
        AWKWARD,
        "sandbox",
    ]
    assert [value("NEW", NEW=""), value("NEW")] == ["", "unset"]
    assert value("LONG", LONG="x" * 9000) == "x" * 9000
    interpreter.run_code(assign, language=language)
    assert [value("OWN", OWN="call"), value("OWN")] == ["call", "own"]


def test_the_variables_follow_the_sandboxs_identity(envd, interpreter):
    before = {"envVars": {"FROM_SANDBOX": "sandbox", "SHADOWED": "sandbox"}}
    envd.init(sandboxId="child", **before).raise_for_status()
    assert interpreter.run_code("import os; os.environ['E2B_SANDBOX_ID']").text == "child"
    envd.init(**before).raise_for_status()


def test_a_context_has_its_own_variables_and_folder_until_it_is_restarted_or_removed(interpreter, server):
    (server.home / "it's here").mkdir()
    context = interpreter.create_code_context(cwd="it's here")
    interpreter.run_code("x = 'default'")
    assert interpreter.run_code("x", context=context).error.name == "NameError"
    assert printed(interpreter.run_code("x = 1; import os; print(os.getcwd())", context=context)) == f"{context.cwd}\n"
    assert interpreter.list_code_contexts()[-1] == context

    with ThreadPoolExecutor() as pool:
        stuck = "import signal, time; signal.signal(2, signal.SIG_IGN); open('began', 'w'); time.sleep(1000)"
        running = pool.submit(interpreter.run_code, stuck, context=context)
        eventually((server.home / "it's here/began").exists, PATIENCE_S)
        assert interpreter.run_code("x").text == "default"
        interpreter.restart_code_context(context)
        assert running.result().error.name == "KernelDied"
    assert interpreter.run_code("x", context=context).error.name == "NameError"

    interpreter.remove_code_context(context)
    assert context not in interpreter.list_code_contexts()
    with pytest.raises(NotFoundException):
        interpreter.run_code("x", context=context)


def test_calls_at_once_take_turns_and_get_their_own_output(interpreter):
    with ThreadPoolExecutor(8) as pool:
        done = list(pool.map(lambda n: printed(interpreter.run_code(f"print({n})")), range(24)))
    assert done == [f"{n}\n" for n in range(24)]


def test_a_client_that_leaves_interrupts_its_cell_and_one_that_has_not_begun_never_runs(interpreter, server):
    with ThreadPoolExecutor() as pool:
        code = "kept = 1; open('waiting', 'w'); import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)"
        first = pool.submit(interpreter.run_code, code)
        eventually((server.home / "waiting").exists, PATIENCE_S)
        with pytest.raises(TimeoutException):
            interpreter.run_code("kept = 2", timeout=0.3)
        eventually(lambda: server.http.get("/health").is_success, PATIENCE_S)
        (server.home / "go").touch()
        assert not first.result().error
    with pytest.raises(TimeoutException):
        interpreter.run_code("time.sleep(1000)", timeout=0.5)
    assert interpreter.run_code("kept", timeout=PATIENCE_S).text == "1"


def test_a_kernel_that_dies_is_an_error_and_is_replaced(interpreter):
    assert interpreter.run_code("x = 1; import os; os.kill(os.getpid(), 9)").error.name == "KernelDied"
    assert interpreter.run_code("x").error.name == "NameError"
    assert interpreter.run_code("import os; os.environ['SHADOWED']").text == "sandbox"


def test_any_installed_kernel_is_a_language_and_gets_the_sandboxs_variables(interpreter, server):
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (folder := server.home / ".local/share/jupyter/kernels/other").mkdir()
    (folder / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "Other", "language": "Other"}))
    context = interpreter.create_code_context(language="OTHER")
    assert interpreter.run_code("import os; os.environ['SHADOWED']", context=context).text == "sandbox"
    with pytest.raises(SandboxException, match="only python and bash"):
        interpreter.run_code("1", context=context, envs={"A": "b"})


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/execute", {}, 400, "code: Field required"),
        ("/execute", {"code": "1", "language": "cobol"}, 400, "no kernel for 'cobol'; this sandbox has bash"),
        ("/execute", {"code": "1", "language": "python", "context_id": "c"}, 400, "not both"),
        ("/execute", {"code": "1", "env_vars": {"A=B": ""}}, 400, "env_vars"),
        ("/execute", {"code": "1", "env_vars": {"A": "\0"}}, 400, "env_vars"),
        ("/execute", {"code": "1", "language": "bash", "env_vars": {"a b": ""}}, 400, "'a b' cannot be"),
        ("/contexts", {"cwd": "/absent"}, 400, "'/absent' is not a folder"),
        ("/contexts/absent/restart", {}, 404, "no context 'absent'"),
    ],
)
def test_a_mistake_is_named(envd, server, path, body, status, words):
    reply = server.http.post(path, json=body, headers={"X-Access-Token": envd.token})
    assert reply.status_code == status
    assert words in reply.text


@pytest.mark.parametrize("headers", [{}, {"X-Access-Token": "another"}])
def test_no_code_runs_without_the_sandboxs_token(server, headers):
    reply = server.http.post("/execute", json={"code": "open('ran', 'w')"}, headers=headers)
    assert reply.status_code == 401
    assert not (server.home / "ran").exists()
