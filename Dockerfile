FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libssl3 zlib1g \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/outfall /usr/local/bin/outfall
USER 65534:65534
# On this address, Outfall serves only health checks and metrics unless OUTFALL_API_TOKEN is set.
ENV OUTFALL_LISTEN=0.0.0.0:8083
EXPOSE 8083
ENTRYPOINT ["outfall"]
CMD ["run", "/etc/outfall"]
