# A scheduler, workers and S3 storage on one machine. No port is published, and the network is internal.
#   export AWS_ACCESS_KEY_ID=... AWS_SECRET_ACCESS_KEY=...
#   docker compose -f deploy/compose.yaml run --rm client kmedist embed /data/cells.csv --bag person -o s3://kmedist/e.zarr
x-kmedist: &kmedist
  image: kmedist
  build: {context: .., dockerfile: deploy/Dockerfile}
  networks: [private]
  environment:
    AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a key for the storage}
    AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret for the storage}
    AWS_ENDPOINT_URL: http://storage:8333
    AWS_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"
    DASK_SCHEDULER_ADDRESS: tcp://scheduler:8786
  volumes: ["${DATA:-../data}:/data:ro"]

services:
  storage:
    image: chrislusf/seaweedfs
    command: server -dir=/data -s3 -master.telemetry=false
    environment:
      AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID}
      AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY}
    networks: [private]
    volumes: ["storage:/data"]
  bucket:
    <<: *kmedist
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('kmedist', exist_ok=True)"]
    restart: on-failure
    depends_on: [storage]
  scheduler:
    <<: *kmedist
    command: dask scheduler
  worker:
    <<: *kmedist
    command: dask worker tcp://scheduler:8786 --nthreads 1 --memory-limit 2GB
    deploy: {replicas: 4}
    depends_on: [scheduler]
  client:
    <<: *kmedist
    profiles: [client]
    depends_on: [worker, bucket]

networks:
  private: {internal: true}
volumes:
  storage:
