# HyPO on two nodes of eight GPUs, under Kubeflow Trainer 2. After a failure, all pods start again and resume.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: nemo-mwpo-cuda
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      failurePolicy: {maxRestarts: 3}
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 900 # After SIGTERM, the job finishes its step and saves.
                  containers:
                    - name: node
                      image: registry.example.com/nemo-mwpo:cuda # from docker/cuda.Dockerfile
                      volumeMounts:
                        - {name: shared, mountPath: /shared}
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - name: shared # All pods must be able to write to it: ReadWriteMany.
                      persistentVolumeClaim: {claimName: shared}
                    - name: shm # A container's own /dev/shm has only 64 MB.
                      emptyDir: {medium: Memory}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: hypo-8b
spec:
  runtimeRef: {name: nemo-mwpo-cuda, kind: TrainingRuntime}
  trainer:
    numNodes: 2
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
    command: [nemo-mwpo, train]
    args:
      - recipe=hypo_llama3_instruct
      - output_dir=/shared/hypo-8b
      - cache_dir=/shared/cache
    env:
      - {name: HF_HOME, value: /shared/huggingface}
      - name: HF_TOKEN
        valueFrom:
          secretKeyRef: {name: huggingface, key: token, optional: true}
