"""From a recording to a verdict, in pure functions. The live watcher and the post-mortem share them."""
