ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUN_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
# 1 trains the binary on a sample load, which takes about twice as long. 0 is a plain release build.
ARG PGO=1
WORKDIR /weir
COPY . .
# The two caches keep downloaded and compiled dependencies from one build to the next.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/weir/target \
    if [ "$PGO" = 1 ]; then \
        scripts/pgo && cp target/pgo/weir /weir.bin; \
    else \
        cargo build --release --locked && cp target/release/weir /weir.bin; \
    fi && strip /weir.bin

FROM ${RUN_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /weir.bin /usr/bin/weir
COPY packaging/weir.yaml /etc/weir/weir.yaml
# `weir run --domain` keeps its state under $HOME, so the link leads that to the volume.
ENV HOME=/
RUN install -d -o 65532 -g 65532 -m 700 /var/lib/weir \
    && install -d /.local/state \
    && ln -s /var/lib/weir /.local/state/weir
USER 65532:65532
VOLUME /var/lib/weir
EXPOSE 8080 80 443
# The second try is for a config that cannot be read, while Weir serves its last good one.
HEALTHCHECK --interval=10s --timeout=5s CMD weir status || weir status --admin 127.0.0.1:9090
ENTRYPOINT ["weir"]
CMD ["run"]
