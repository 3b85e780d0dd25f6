"""The controls at the end of a demo notebook: change the experiment, and run it again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..errors import RanktraceError
from ..verdict.privacy import scrub
from .widgets import with_stand_in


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
        self._result = ipywidgets.Output()
        self._row = ipywidgets.HBox(layout={"flex_flow": "row wrap"})
        self._renew_button()
        self.widget = ipywidgets.VBox([self._row, self._result])
        self.widget.add_class("ranktrace-panel")

    def _renew_button(self) -> None:
        """A button starts one run. The second click of a double click arrives after that run, and finds it spent."""
        import ipywidgets

        self.button = ipywidgets.Button(description="Run again", icon="play", button_style="primary")
        self.button.on_click(self._run)
        self._row.children = [*self.controls.values(), self.button]

    def _run(self, button: Any) -> None:
        from IPython.display import display

        if button.disabled:
            return
        button.disabled = True
        self._result.clear_output()
        with self._result:
            try:
                result = self._rerun(**{name: control.value for name, control in self.controls.items()})
                display(*self._describe(result))
            except RanktraceError as error:
                print(scrub(str(error)))
            except KeyboardInterrupt:
                pass  # the ranks have ended, and there is no later cell to stop
            finally:
                self._renew_button()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """The controls where there is a kernel, and a sentence about them where there is none."""
        text = f"Run this cell in JupyterLab (ranktrace lab) to get controls for {', '.join(self.controls)}."
        return with_stand_in(self.widget, text, **options)
