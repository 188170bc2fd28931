# Two nodes of eight GPUs. Set the image (see docker/), the volume claim and the overrides, then
#   kubectl apply -f launch/kubernetes.yaml
# The run folder is named after the Job, so a restarted pod resumes.
# With no volume that all nodes can mount: set CHECKPOINTS, make `shared` an `emptyDir: {}`, give data.path a URL,
# and give the pods the bucket's credentials, through their service account or `envFrom` a secret.
apiVersion: v1
kind: Service
metadata:
  name: fsdp-trainer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: fsdp-trainer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fsdp-trainer
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 10
  template:
    spec:
      subdomain: fsdp-trainer
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 600  # time to save after SIGTERM
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: trainer
          image: fsdp-trainer:cuda
          command: [/opt/fsdp-trainer/launch/torchrun.sh]
          args: [+experiment=sd_unet_te, pipeline=sd15, data.path=/shared/photos, data.cache_dir=/shared/cache]
          env:
            - name: JOB_ID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - name: ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: HEAD, value: $(JOB_ID)-0.fsdp-trainer}
            - {name: NODES, value: "2"}  # as `completions`
            - {name: WAIT, value: "1800"}  # for the other pods: a node may have to start, and pull the image
            - {name: RUNS, value: /shared/runs}
            - {name: CHECKPOINTS, value: ""}  # such as s3://bucket/runs
            - {name: HF_HOME, value: /shared/huggingface}  # so that a restart downloads nothing
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: memory, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: shared}  # ReadWriteMany
        - name: memory  # data loader workers and NCCL need more than a container's 64 MB
          emptyDir: {medium: Memory}
