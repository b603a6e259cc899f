"""Makes a study's runs. Only this process writes: workers send back what they reach."""

import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from adlr.lab.run.trainer import News
from adlr.lab.settings import SEARCH_SEED, Run
from adlr.lab.study import store
from adlr.lab.study.workers import Workers


def finish(
    study: store.Study,
    out: Path,
    wanted: Callable[[], list[Run]],
    workers: Workers,
    show: Callable[[Run, News, int], None],
) -> None:
    """`show` is told the news of a run, and how many runs are left as far as is known."""
    waiting, active = deque(wanted()), dict[Run, Path]()
    with _deferring_ctrl_c() as pressed:
        while (waiting or active) and not pressed:
            while waiting and len(active) < workers.count():
                run = waiting.popleft()
                active[run] = store.run_folder(out, run)
                workers.start(run, store.read_checkpoint(active[run]))
            if not (message := workers.receive()):
                continue
            run, news = message
            if run not in active:  # a worker that was given up for lost may still report
                continue
            if news.checkpoint:
                store.write(active[run] / store.CHECKPOINT, news.checkpoint)
            if news.result:
                store.write_result(active.pop(run), news.result)
                study.results[run] = news.result
                if study.setup.search and (run.seed == SEARCH_SEED or not waiting):
                    waiting = deque(other for other in wanted() if other not in active)
                    store.plan(out, study, [*active, *waiting])
            show(run, news, len(waiting) + len(active))


@contextmanager
def _deferring_ctrl_c() -> Iterator[list[bool]]:
    """Python would raise it wherever it happens to be, and drop it if that is in a finalizer."""
    pressed: list[bool] = []

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)  # a second one does not wait
        pressed.append(True)

    usual = signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, usual)
    if pressed:
        raise KeyboardInterrupt
