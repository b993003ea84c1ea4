import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("jupyter_client") else ["*.py"]
