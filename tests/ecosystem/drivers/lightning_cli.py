"""Lightning's demos have no main program, so its own command line runs them."""

from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI()
