"""A finished run's outputs. The one module of this package that needs torch."""

from pathlib import Path

from disco_py.export.site import export_model
from disco_py.files import folder_atomic
from disco_py.model.store import Model
from disco_py.task.schema import Task


def publish(folder: Path, model: Model, task: Task) -> None:
    model.module.cpu().eval()
    with folder_atomic(folder / "model") as draft:
        model.save(draft)
    export_model(model, folder / "web", title=task.title or task.id)
    (folder / "state" / "published").touch()
