// The main calls again, through the JavaScript SDK.
import assert from "node:assert/strict";
import { CommandExitError, Sandbox } from "e2b";

const sandbox = await Sandbox.create({ metadata: { tour: "a/b c" } });
await sandbox.files.write("folder/a.sh", "echo $((6 * 7)); exit 3");
assert.deepEqual((await sandbox.files.list("folder")).map((entry) => entry.name), ["a.sh"]);
await assert.rejects(
  sandbox.commands.run("bash folder/a.sh"),
  (error) => error instanceof CommandExitError && error.exitCode === 3 && error.stdout === "42\n",
);

const reader = await sandbox.commands.run("head -n1", { background: true, stdin: true });
await sandbox.commands.sendStdin(reader.pid, "typed\n");
assert.equal((await reader.wait()).stdout, "typed\n");

const listed = await Sandbox.list({ query: { metadata: { tour: "a/b c" } } }).nextItems();
assert.deepEqual(listed.map((info) => info.sandboxId), [sandbox.sandboxId]);

await sandbox.pause();
assert.equal(await sandbox.isRunning(), false);
const resumed = await Sandbox.connect(sandbox.sandboxId);
assert.match(await (await fetch(await resumed.downloadUrl("folder/a.sh"))).text(), /^echo/);
await resumed.kill();
console.log("ended");
