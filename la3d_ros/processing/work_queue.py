"""A bounded queue with one worker thread."""

import traceback
from collections import deque
from collections.abc import Callable
from threading import Condition, Thread
from typing import Generic, TypeVar

from la3d_ros.processing.request import BusyError

MAX_WAITING_COUNT = 16

Task = TypeVar("Task")


class WorkQueue(Generic[Task]):
    """Runs tasks in order on the worker thread. A lock guards the queue."""

    def __init__(self, run_task: Callable[[Task], None], on_task_done: Callable[[], None]) -> None:
        """Both callbacks run on the worker thread, the second after the task has left the queue."""
        self._run_task = run_task
        self._on_task_done = on_task_done
        self._tasks: deque[Task] = deque()  # the first one is running
        self._condition = Condition()
        Thread(target=self._run_worker, name="la3d_worker", daemon=True).start()

    def __len__(self) -> int:
        return len(self._tasks)

    def get_tasks(self) -> list[Task]:
        """Return the running task, then the waiting ones."""
        with self._condition:
            return list(self._tasks)

    def add_task(self, task: Task) -> None:
        """Append `task`. Raise BusyError if MAX_WAITING_COUNT tasks are waiting."""
        with self._condition:
            if len(self._tasks) > MAX_WAITING_COUNT:
                raise BusyError(f"{MAX_WAITING_COUNT} queries are already waiting")
            self._tasks.append(task)
            self._condition.notify_all()

    def remove_if_waiting(self, task: Task) -> bool:
        """Remove `task` unless it has started, and return whether it was removed."""
        with self._condition:
            is_waiting = task in self._tasks and task is not self._tasks[0]
            if is_waiting:
                self._tasks.remove(task)
            return is_waiting

    def wait_until_empty(self) -> None:
        """Block until all tasks have run."""
        with self._condition:
            self._condition.wait_for(lambda: not self._tasks)

    def _run_worker(self) -> None:
        # No local variable refers to a task, since it would keep the model alive while idle.
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._tasks)
            try:
                self._run_task(self._tasks[0])
            except Exception:  # the waiting tasks must still run
                traceback.print_exc()
            with self._condition:
                self._tasks.popleft()
                self._on_task_done()
                self._condition.notify_all()
