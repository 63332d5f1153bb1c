"""The database libraries that the field `library` of DRIVER_BANK can name.

Each has `connect` for `run_in`, and `execute` for a statement whose parameters are written `{0}`, `{1}` and
so on. With an async library, await the result of `execute`. Each imports its package late, so that drivers
start quickly.
"""

from contextlib import asynccontextmanager, contextmanager


class Psycopg:
    is_async = False

    def __init__(self, url):
        self.url = url

    def connect(self):
        import psycopg

        return psycopg.connect(self.url)

    def execute(self, connection, sql, *arguments):
        return connection.execute(sql.format(*["%s"] * len(arguments)), arguments)

    @contextmanager
    def transaction(self):
        with self.connect() as connection:
            yield connection


class AsyncPsycopg(Psycopg):
    is_async = True

    def connect(self):
        import psycopg

        return psycopg.AsyncConnection.connect(self.url)

    @asynccontextmanager
    async def transaction(self):
        async with await self.connect() as connection:
            yield connection


class Asyncpg:
    is_async = True

    def __init__(self, url):
        self.url = url

    def connect(self):
        import asyncpg

        return asyncpg.connect(self.url)

    def execute(self, connection, sql, *arguments):
        placeholders = [f"${number + 1}" for number in range(len(arguments))]
        return connection.execute(sql.format(*placeholders), *arguments)

    @asynccontextmanager
    async def transaction(self):
        connection = await self.connect()
        try:
            async with connection.transaction():
                yield connection
        finally:
            await connection.close()


class SqlAlchemy:
    is_async = False

    def __init__(self, url):
        from sqlalchemy import create_engine
        from sqlalchemy.orm import sessionmaker

        engine = create_engine("postgresql+psycopg://", creator=Psycopg(url).connect, pool_size=0)
        self.connect = sessionmaker(engine)

    def execute(self, session, sql, *arguments):
        from sqlalchemy import text

        parameters = {f"p{number}": argument for number, argument in enumerate(arguments)}
        return session.execute(text(sql.format(*[f":{name}" for name in parameters])), parameters)

    def transaction(self):
        return self.connect.begin()


class AsyncSqlAlchemy(SqlAlchemy):
    is_async = True

    def __init__(self, url):
        from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

        engine = create_async_engine("postgresql+asyncpg://", async_creator=Asyncpg(url).connect, pool_size=0)
        self.connect = async_sessionmaker(engine)


LIBRARIES = {
    "psycopg": Psycopg,
    "psycopg-async": AsyncPsycopg,
    "asyncpg": Asyncpg,
    "sqlalchemy": SqlAlchemy,
    "sqlalchemy-async": AsyncSqlAlchemy,
}
