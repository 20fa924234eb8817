# What cluster/aws.yaml needs in an account: a bucket, and a role each for the head and the workers.
AWSTemplateFormatVersion: "2010-09-09"
Parameters:
  Bucket: {Type: String, Description: A new bucket for data and checkpoints}
Resources:
  Store:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    Properties:
      BucketName: {Ref: Bucket}
      LifecycleConfiguration:  # a preempted worker leaves its uploads unfinished
        Rules: [{Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}}]
  StoreAccess:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action:
              - s3:ListBucket
              - s3:ListBucketMultipartUploads
              - s3:GetBucketLocation
              - s3:GetObject
              - s3:PutObject
              - s3:DeleteObject
              - s3:AbortMultipartUpload
            Resource: [{"Fn::Sub": "${Store.Arn}"}, {"Fn::Sub": "${Store.Arn}/*"}]
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
      ManagedPolicyArns: [{Ref: StoreAccess}]
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
      ManagedPolicyArns: [{Ref: StoreAccess}, "arn:aws:iam::aws:policy/AmazonEC2FullAccess"]
      Policies:
        - PolicyName: launch-workers
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: "iam:PassRole", Resource: {"Fn::GetAtt": [WorkerRole, Arn]}}
              - {Effect: Allow, Action: "ssm:GetParameters", Resource: "arn:aws:ssm:*::parameter/aws/service/*"}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: swarm-worker, Roles: [{Ref: WorkerRole}]}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: swarm-head, Roles: [{Ref: HeadRole}]}
