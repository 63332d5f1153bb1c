"""Classifies and describes the errors of the database libraries, without quoting rows or credentials."""

import sys

# The SQLSTATE classes that a retry cannot fix, such as 28 (login refused) and 42 (missing object or
# permission).
_PERMANENT_SQLSTATE_CLASSES = ("0A", "22", "23", "28", "3D", "3F", "42", "54", "P0")


def is_permanent(error: Exception) -> bool:
    return _sqlstate(error).startswith(_PERMANENT_SQLSTATE_CLASSES)


def describe_database_error(error: Exception) -> str:
    """Describes a permanent database failure, with a fix if an object or a permission is missing."""
    is_missing = _sqlstate(error).startswith(("3F", "42"))
    fix = " Apply what `outfall policy --consumer GROUP --format postgres` prints." if is_missing else ""
    return f"the database cannot be used: {summarize(error).rstrip('.')}.{fix}"


def summarize(error: Exception) -> str:
    """Returns the error's type and first line. Later lines hold Postgres's detail, which can quote a row."""
    error = unwrap(error)
    kind = type(error).__name__
    # psycopg's error for a malformed URL quotes the URL, with its password.
    if kind == "ProgrammingError" and not _sqlstate(error):
        return f"{kind}: its URL cannot be read"
    first_line = str(error).partition("\n")[0]
    return f"{kind}: {first_line}"


def unwrap(error: Exception) -> Exception:
    """Returns the driver's error if SQLAlchemy has wrapped it. The wrapper's text lists the SQL's
    parameters.
    """
    original = getattr(error, "orig", None) if _is_statement_error(error) else None
    return original if isinstance(original, Exception) else error


def hide_parameters(error: Exception) -> None:
    """Removes the SQL's parameters from the text of a SQLAlchemy error, so that no traceback prints them."""
    if _is_statement_error(error):
        vars(error)["hide_parameters"] = True


def _is_statement_error(error: Exception) -> bool:
    errors = sys.modules.get("sqlalchemy.exc")
    return errors is not None and isinstance(error, errors.StatementError)


def _sqlstate(error: Exception) -> str:
    """Returns the error's SQLSTATE, or "" if the error did not come from the server."""
    error = unwrap(error)
    # psycopg2 has its own name for the SQLSTATE.
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""
