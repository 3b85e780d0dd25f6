"""The controls at the end of a demo notebook: change the experiment, and run it again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from html import escape
from typing import Any

from ..errors import RanktraceError


class RerunPanel:
    """`rerun` gets `ranks` and each switch by name, and `describe` gives what to show of its result."""

    def __init__(
        self, rerun: Callable[..., Any], describe: Callable[[Any], list[Any]], ranks: int, switches: Mapping[str, bool]
    ) -> None:
        import ipywidgets

        self._rerun, self._describe = rerun, describe
        snug = {"width": "auto", "margin": "2px 20px 2px 0"}
        self.controls = {
            "ranks": ipywidgets.Dropdown(
                description="ranks",
                options=sorted({1, 2, 3, 4, ranks}),
                value=ranks,
                layout=snug,
                style={"description_width": "initial"},
            ),
            **{
                name: ipywidgets.Checkbox(description=name, value=value, indent=False, layout=snug)
                for name, value in switches.items()
            },
        }
        self.button = ipywidgets.Button(description="Run again", icon="play", button_style="primary")
        self.button.on_click(self._run)
        self._result = ipywidgets.Output()
        row = ipywidgets.HBox([*self.controls.values(), self.button], layout={"flex_flow": "row wrap"})
        self.widget = ipywidgets.VBox([row, self._result])
        self.widget.add_class("ranktrace-panel")

    def _run(self, _: object) -> None:
        from IPython.display import display

        self.button.disabled = True
        self._result.clear_output()
        with self._result:
            try:
                result = self._rerun(**{name: control.value for name, control in self.controls.items()})
                display(*self._describe(result))
            except RanktraceError as error:
                print(error)
            except KeyboardInterrupt:
                pass  # the ranks have ended, and there is no later cell to stop
            finally:
                self.button.disabled = False

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """The controls where there is a kernel, and a sentence about them where there is none."""
        text = f"In JupyterLab (ranktrace lab), controls appear here for {', '.join(self.controls)}."
        return {**self.widget._repr_mimebundle_(**options), "text/plain": text, "text/html": f"<i>{escape(text)}</i>"}
