"""The speed that the terminal and the dashboard show."""

from swarm.terminal.display import TerminalSummary
from swarm.web.run_summary import RunSummary


def step(number, time):
    return {"event": "step", "step": number, "time": time, "seconds": 1.0, "tokens": 600, "loss": 1, "grad_norm": 1}


def test_the_terminal_and_the_dashboard_count_the_time_between_steps_but_not_between_coordinators():
    terminal = TerminalSummary()
    dashboard = RunSummary()
    events = [{"event": "plan", "steps": 10, "time": 0}, step(1, 100), step(2, 104)]
    events += [{"event": "listening", "time": 500}, step(3, 600)]
    for event in events:
        terminal.add(event)
        dashboard.add(event)
    figures = dashboard.figures()
    assert (figures["tokens_per_second"], figures["seconds_left"]) == (300, 14)
    assert terminal.speed() == "300 tokens/s  0:00:14 left"
