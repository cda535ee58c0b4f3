# Trains in one container, for people who run docker compose themselves. From the folder with your manifests:
#
#   export RUNNER_IMAGE=$(runner image) RUNNER_USER=$(id -u):$(id -g)
#   docker compose -f docker/compose.yaml --project-directory . up
#
# Ctrl-C saves and stops, and the next `up` resumes the run. The run is in ./runs.
services:
  train:
    image: ${RUNNER_IMAGE:?set it to what `runner image` prints}
    command: [job, "${RUNNER_MANIFEST:-manifests/tts_stage2.toml}", --run-id, "${RUNNER_RUN_ID:-compose}"]
    user: ${RUNNER_USER:?set it to your uid:gid, so that the files are yours}
    working_dir: /work
    volumes:
      - .:/work
    shm_size: 2gb
    stop_grace_period: 330s
    # With the NVIDIA Container Toolkit:
    # deploy: { resources: { reservations: { devices: [{ driver: nvidia, count: all, capabilities: [gpu] }] } } }
