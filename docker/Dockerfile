# `runner image` builds this file, with a build context that it assembles from the installed package.
# The base is any Debian or Ubuntu whose python3 is 3.11 or later. torch's wheels include the CUDA libraries.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
USER root

# CA certificates for a TLS-intercepting proxy. Without launch.build.ca_bundle the file is empty.
COPY ca-bundle.pem /opt/runner/
# torch.compile needs a compiler and Python's headers at run time, and NCCL needs libibverbs for InfiniBand.
RUN extra=/opt/runner/ca-bundle.pem; set -e; \
    if [ -s $extra ]; then mkdir -p /etc/ssl/certs && cat $extra >>/etc/ssl/certs/ca-certificates.crt; fi; \
    apt-get update; \
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates g++ ibverbs-providers libibverbs1 python3 python3-dev python3-venv; \
    rm -rf /var/lib/apt/lists/*; \
    cat /etc/ssl/certs/ca-certificates.crt $extra >/opt/runner/trusted.pem; \
    useradd --uid 10001 --no-log-init --home-dir /tmp/home runner; \
    python3 -m venv /opt/runner/venv; \
    echo /opt/runner/code >"$(echo /opt/runner/venv/lib/python3*/site-packages)/runner.pth"
# Compose runs this as the calling user, who is not in /etc/passwd. So USER is set, and HOME is writable by all.
ENV PATH=/opt/runner/venv/bin:$PATH VIRTUAL_ENV=/opt/runner/venv HOME=/tmp/home USER=runner \
    SSL_CERT_FILE=/opt/runner/trusted.pem REQUESTS_CA_BUNDLE=/opt/runner/trusted.pem \
    AWS_CA_BUNDLE=/opt/runner/trusted.pem UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1

ARG INDEX_URL
COPY dependencies/ /opt/runner/dependencies/
RUN cd /opt/runner/dependencies; set -e; \
    pip install --no-cache-dir ${INDEX_URL:+--index-url "$INDEX_URL"} --constraint pins.txt uv; \
    uv pip install ${INDEX_URL:+--default-index "$INDEX_URL"} --constraint pins.txt --requirement names.txt

# Plugins depend on "runner". excluded.txt keeps a package of that name from being fetched from an index.
COPY packages/ /opt/runner/packages/
RUN cd /opt/runner/packages; \
    [ ! -s names.txt ] || uv pip install ${INDEX_URL:+--default-index "$INDEX_URL"} \
        --excludes excluded.txt --requirement names.txt

WORKDIR /tmp
ENTRYPOINT ["python", "-P", "-m", "runner"]
USER 10001:10001

# Keep this the last step, so that rebuilds are fast: on some storage drivers every step scans the whole image.
# That is also why runner's bytecode is not compiled here.
COPY code/ /opt/runner/code/
