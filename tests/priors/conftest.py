from tests.notices.conftest import blank_pages, harness, make_harness, uid

__all__ = ["blank_pages", "harness", "make_harness", "uid"]
