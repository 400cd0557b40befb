# recsys without GPU libraries:
#   docker build -t recsys .
#   docker run --rm --user "$(id -u)" -v "$PWD:/data" recsys train events.csv
FROM python:3.14-slim

COPY requirements-cpu.txt /source/
RUN pip install --no-cache-dir --no-compile --index-url https://download.pytorch.org/whl/cpu torch
RUN pip install --no-cache-dir --no-compile -r /source/requirements-cpu.txt
COPY pyproject.toml README.md /source/
COPY recsys /source/recsys
RUN pip install --no-cache-dir --no-compile --no-deps /source
# This compiles the modules that recsys uses, and only those.
RUN python -c "import recsys.cli.main, recsys.batch.score, recsys.training.job, faiss, scipy.sparse, torch._dynamo"
RUN useradd --uid 10001 --create-home recsys && install -d -o recsys /data

USER 10001
# torch asks for the account's name, which one that is given with --user lacks.
ENV USER=recsys RECSYS_CACHE=/data/.recsys-cache
WORKDIR /data
ENTRYPOINT ["recsys"]
CMD ["--help"]
