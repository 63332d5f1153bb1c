"""Accepts payments over HTTP, and writes an event for each one in the same transaction."""

import os

from fastapi import FastAPI
from outfall_kit import emit
from pydantic import BaseModel
from sqlalchemy import create_engine, make_url
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker


class Base(DeclarativeBase):
    pass


class Payment(Base):
    __tablename__ = "payments"

    id: Mapped[int] = mapped_column(primary_key=True)
    account: Mapped[str]
    cents: Mapped[int]


class NewPayment(BaseModel):
    account: str
    cents: int


engine = create_engine(make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg"))
sessions = sessionmaker(engine)
app = FastAPI()


@app.post("/payments", status_code=201)
def pay(payment: NewPayment) -> None:
    with sessions.begin() as session:
        session.add(Payment(account=payment.account, cents=payment.cents))
        emit(session, "payment", payment.account, "PaymentReceived", {"cents": payment.cents})
