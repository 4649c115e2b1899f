"""Users' data as problems: sources -> table -> layouts -> prompts -> problems -> split."""

from ngu.data.load import Data, load_data

__all__ = ["Data", "load_data"]
