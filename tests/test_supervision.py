"""Roles that hang or fail and a driver that pauses, as `status` and the Ray dashboard show them."""

import json
import os
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import psutil

from live import QFLEET, TESTS, Live, role_in, wait_for

TRAIN = ("train", "probes:Troubled", "--actors", "1", "--steps", "1e9", "--device", "cpu")
TRAIN += ("--set", "env_processes=false")  # the tests find an environment by its role's pid
SETTINGS = ("--warmup", "100", "--set", "hidden=16", "loss=probes:troubled_loss", "eval_share=1")


def troubled(tmp_path, *settings):
    out, env = tmp_path / "run", {"TROUBLE": str(tmp_path)}
    return Live(out, *TRAIN, "--out", out, *SETTINGS, *settings, cwd=TESTS, env=env)


def order(live, name, place, what):
    (draft := live.log.with_name("draft")).write_text(what)
    draft.rename(live.log.with_name(f"{live.role(name)['pid']}.{place}"))


def back_at_work(live, name, restarts):
    def back(status):
        role = role_in(status, name)
        return role["restarts"] == restarts and role["rate"]

    return live.until(back)


def test_a_hang_is_named_and_costs_one_restart_and_a_slow_simulator_none(tmp_path):
    with troubled(tmp_path, "hang_timeout=7", "dashboard=false") as live:
        live.until(lambda s: s["eval_score"])
        (slow := tmp_path / f"{live.role('actor-0')['pid']}.slow").touch()
        time.sleep(10)  # a step of its 8 environments takes longer than hang_timeout
        slow.unlink()
        assert live.until_it_learns_on()["restarts"] == 0

        for name, place in (("actor-0", "step"), ("evaluator", "reset"), ("learner", "loss")):
            hung = psutil.Process(live.role(name)["pid"])
            order(live, name, place, "1e6")
            status = live.until(lambda s, name=name: role_in(s, name)["stalled_seconds"])
            assert f"{name} has made no progress" in status["advice"].replace("the eval", "eval")
            assert "in trouble (probes.py, line " in status["advice"]
            assert "add about" not in status["advice"] or name == "evaluator"
            status = back_at_work(live, name, 1)
            assert not hung.is_running() or hung.status() == psutil.STATUS_ZOMBIE
        assert status["restarts"] == 3

        frozen = psutil.Process(live.role("shard-0")["pid"])
        frozen.suspend()  # as when native code holds the GIL: not even its watchdog runs
        live.until(lambda s: "shard-0 has not answered" in s["advice"])
        back_at_work(live, "shard-0", 1)
        assert live.until_it_learns_on()["restarts"] == 4
        wait_for(lambda: not frozen.is_running(), "the frozen shard to be killed")
        live.process.terminate()
        assert live.ended() == 0


class Dashboard:
    def __init__(self, status):
        self._url, self._token = status["dashboard_url"], Path(status["token_path"]).read_text()

    def text(self, path):
        headers = {"Authorization": f"Bearer {self._token.strip()}"}
        with urllib.request.urlopen(
            urllib.request.Request(self._url + path, None, headers)
        ) as page:
            return page.read().decode()

    def events(self, words):
        """As the first page loads them."""
        jobs = json.loads(self.text("/events"))["data"]["events"]
        return [e["message"] for job in jobs.values() for e in job if words in e["message"]]

    def actor(self, pid):
        rows = json.loads(self.text("/logical/actors"))["data"]["actors"].values()
        return next((row for row in rows if row["pid"] == pid), {})

    def log(self, pid):
        row = wait_for(lambda: self.actor(pid), "the actor's row")
        return self.text(f"/api/v0/logs/file?actor_id={row['actorId']}&suffix=err")


def test_the_dashboard_shows_score_speed_and_restarts_and_the_fleet_needs_no_driver(tmp_path):
    with troubled(tmp_path) as live:
        status = live.until(lambda s: s["eval_score"])
        dashboard = Dashboard(status)

        def figures():
            lines = [line for line in dashboard.events("steps/s") if "- in eval" not in line]
            return lines and lines[-1]

        line = wait_for(figures, "the run's figures")
        score = float(line.removeprefix("run: Score ").partition(" in training")[0])
        speed = float(line.partition(" steps/s")[0].rpartition(" ")[2].replace(",", ""))
        records = [record for record in live.run.metrics() if record["kind"] == "train"]
        assert 1 <= score <= 28  # the least and the most that an episode can give
        assert 0 < speed <= 1.5 * max(record["steps_per_second"] for record in records)
        assert "of the budget. Bottleneck: actors: the learner waits" in line

        # It stalls until its rate is 0, and only then raises.
        old = live.role("actor-0")["pid"]
        order(live, "actor-0", "step", "7")
        new = role_in(back_at_work(live, "actor-0", 1), "actor-0")["pid"]
        cause = "it raised TimeoutError: 100% of the simulator's answers are late"
        (event,) = wait_for(lambda: dashboard.events("Restarting actor-0"), "the restart's event")
        assert f"(restart 1): {cause}. About " in event
        assert cause in wait_for(lambda: dashboard.actor(old)["exitDetail"].strip("-"), "the exit")
        assert wait_for(lambda: dashboard.actor(new).get("reprName"), "the new row").startswith(
            "actor-0, restart 1: it raised Timeout"
        )
        assert "(restart 1): it raised TimeoutError" in dashboard.log(new)
        assert "%" not in dashboard.log(new)

        os.kill(live.role("learner")["pid"], signal.SIGKILL)
        new = role_in(back_at_work(live, "learner", 1), "learner")["pid"]
        assert "(restart 1): its process died. It goes back " in dashboard.log(new)

        before, driver = live.until_it_learns_on(), psutil.Process(live.process.pid)
        journal = live.run.path / "replay"

        def stored():
            return sum(path.stat().st_size for path in journal.rglob("*.segments"))

        driver.suspend()
        wait_for(lambda: live.run.status()["stale_seconds"], "the figures to be marked")
        shown = subprocess.check_output([*QFLEET, "status", live.run], text=True)
        assert "s old: the driver is paused" in shown
        assert "/s)" not in shown
        size = stored()
        wait_for(lambda: stored() > size + 50_000, "several segments, each of which needs credit")
        driver.resume()
        status = live.until(lambda s: s["steps"] > before["steps"] + 1000)
        assert role_in(status, "actor-0")["weight_lag"] < status["updates"] - before["updates"]
        assert status["restarts"] == 2

        live.run.stop()
        assert live.ended() == 0
    assert live.run.status()["eval_is_final"]
    assert not Path(status["token_path"]).parent.exists()
